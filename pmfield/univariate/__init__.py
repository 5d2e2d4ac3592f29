"""The default estimator: fields on several axes and bases, averaged by evidence."""

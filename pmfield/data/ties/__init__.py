"""The tie model: why values repeat, and what each recorded value stands for."""

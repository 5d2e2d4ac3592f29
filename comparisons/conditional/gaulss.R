# Print the CPU seconds that mgcv's gaulss takes to fit a table and predict 200 rows.
# Location and scale each get a smooth of every numeric column, and every factor.
suppressMessages(library(mgcv))
for (path in commandArgs(trailingOnly = TRUE)) {
  rows <- read.csv(path, stringsAsFactors = TRUE)
  columns <- setdiff(names(rows), "y")
  terms <- ifelse(sapply(rows[columns], is.factor), columns, sprintf("s(%s)", columns))
  formulas <- list(reformulate(terms, "y"), reformulate(terms))
  # The Fellner-Schall update is the faster of its two optimisers.
  seconds <- system.time(
    predict(gam(formulas, gaulss(), rows, optimizer = "efs"), rows[1:200, ])
  )
  cat(sum(seconds[1:2]), "\n")
}

# Prints the least CPU seconds of three ashr fits to each CSV file of kind, observed, design.
suppressPackageStartupMessages(library(ashr))

fit_ash <- function(rows) {
  y <- rows$observed
  design <- rows$design
  if (rows$kind[1] == "normal") {
    return(ash(y, design, mixcompdist = "halfuniform", mode = median(y)))
  }
  likelihood <- if (rows$kind[1] == "binomial") lik_binom(y, design) else lik_pois(y, design)
  ash(rep(0, length(y)), 1, mixcompdist = "halfuniform", lik = likelihood, mode = median(y / design))
}

for (rows in lapply(commandArgs(trailingOnly = TRUE), read.csv)) {
  seconds <- replicate(3, sum(system.time(fit_ash(rows), gcFirst = FALSE)[1:2]))
  cat(min(seconds), "\n")
}

# bayesm's hierarchical logit, with its default priors, for benchmarks/choices.py.
# Rscript bayesm.R rows.csv out.bin components steps keep seed
# The rows are user, chosen and then the design, set by set. It prints the seconds of sampling.
suppressMessages(library(bayesm))
given <- commandArgs(trailingOnly = TRUE)
numbers <- as.integer(given[3:6])
rows <- read.csv(given[1])
p <- nrow(rows) / sum(rows$chosen)
users <- lapply(split(rows, rows$user), function(own) {
  list(y = (which(own$chosen == 1) - 1) %% p + 1, X = as.matrix(own[, -(1:2)]))
})
set.seed(numbers[4])
seconds <- system.time(capture.output(
  fit <- rhierMnlRwMixture(
    list(lgtdata = unname(users), p = p),
    list(ncomp = numbers[1]),
    list(R = numbers[2], keep = numbers[3], nprint = 0)
  )
))[["elapsed"]]
writeBin(as.vector(fit$betadraw), given[2], size = 4)
cat(seconds)

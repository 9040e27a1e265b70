# lme4 with every random slope. Arguments: the folder of train.csv and test.csv, the formula, and
# the family. It writes each test row's log density, the fixed effects and its seconds there.
suppressMessages(library(lme4))
given <- commandArgs(trailingOnly = TRUE)
at <- function(name) file.path(given[1], name)
train <- read.csv(at("train.csv"))
test <- read.csv(at("test.csv"))
binary <- given[3] == "binomial"

seconds <- system.time({
  model <- if (binary) glmer(as.formula(given[2]), train, binomial) else lmer(as.formula(given[2]), train)
})[["elapsed"]]
mean <- predict(model, test, type = "response", allow.new.levels = TRUE)
density <- if (binary) dbinom(test$y, 1, mean, log = TRUE) else dnorm(test$y, mean, sigma(model), log = TRUE)

write.csv(data.frame(mean, density, seconds), at("predicted.csv"), row.names = FALSE)
write.csv(coef(summary(model))[, 1:2], at("effects.csv"))

"""The paper's engine, whose flows are trained on each data set."""

"""The method itself, free of any task or framework. docs/method.md gives its formulas in order.

    features → FeatureTransform → ClassStatistics → Estimator → ClassDistributions
                                                                 ├─ augmentation loss → weights
                                                                 ├─ density → logits, unknown score
                                                                 └─ sample

`model.Model` joins the stages, and is the place to start reading.

Yu, Wu, Gao, Fan, Yang and Jia, "Hyperbolic Dual Feature Augmentation for Open-Environment", is
called "the paper" throughout. It extends Gao, Wu, Jia and Harandi, "Hyperbolic Feature
Augmentation via Distribution Estimation and Infinite Sampling on Manifolds", NeurIPS 2022.

Everything from the statistics on is differentiable and takes leading batch dimensions. So
meta-training and prediction run the same code, and many episodes run as one.
"""

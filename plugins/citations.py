"""Citations that several plugins share."""

AC_GAN = (
    "Wang, Miller and Kesidis (2022), Anomaly Detection of Adversarial Examples using "
    "Class-conditional Generative Adversarial Networks"
)
ENCODER = "Jain and Dun, Encoder/Discriminator-Trained CNN for Adversarial Resistance"
CARLINI = "Carlini and Wagner (2017), Towards Evaluating the Robustness of Neural Networks"
MAGNET = "Meng and Chen (2017), MagNet: a Two-Pronged Defense against Adversarial Examples"
ART = "Nicolae et al. (2018), Adversarial Robustness Toolbox"
JURY = "evasion-bench (2027), Jury"

"""The adversarial engine, and the procedure of Hu et al. (2021) as published."""

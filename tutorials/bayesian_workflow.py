# %% [markdown]
# # A Bayesian workflow: NUTS and SVI beside the bounds
#
# A posterior can be narrow because of the data, or because of the model. This tutorial fits an ordinary Bayesian
# regression, and then measures how much of its certainty remains if there is an unmeasured confounder.
#
# The data are the cholestyramine trial analysed by Efron and Feldman (1991), dichotomised as by Balke and Pearl
# (1997): who was offered the drug, who took it, and whose cholesterol fell.

# %%
import arviz as az
import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal

import pyrobound as pb

rows = [(0, 0, 0, 158), (0, 0, 1, 14), (1, 0, 0, 52), (1, 0, 1, 12), (1, 1, 0, 23), (1, 1, 1, 78)]
cells = pd.DataFrame(rows, columns=["offered", "took", "improved", "patients"])
data = cells.loc[cells.index.repeat(cells.pop("patients"))].reset_index(drop=True)
columns = {name: torch.tensor(data[name].to_numpy(), dtype=torch.float32) for name in data}

# %% [markdown]
# ## The model
#
# Two logistic regressions: taking the drug on the offer, and improving on taking it.


# %%
def model(offered, took=None, improved=None):
    uptake = pyro.sample("uptake", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    response = pyro.sample("response", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    with pyro.plate("patients", len(offered)):
        took = pyro.sample("took", dist.Bernoulli(logits=uptake[0] + uptake[1] * offered), obs=took)
        pyro.sample("improved", dist.Bernoulli(logits=response[0] + response[1] * took), obs=improved)


# %% [markdown]
# ## Fit it twice
#
# The runs are short, to keep the tutorial quick. For a paper, run several longer chains.

# %%
pyro.set_rng_seed(0)
pyro.clear_param_store()
nuts = MCMC(NUTS(model, full_mass=True), num_samples=300, warmup_steps=150, disable_progbar=True)
nuts.run(**columns)

svi = SVI(model, AutoMultivariateNormal(model), pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.997}), Trace_ELBO())
for _ in range(1000):
    svi.step(**columns)

# %% [markdown]
# ## Audit the posterior
#
# `pb.audit` computes the effect in each draw, and compares it with the bounds for the model's graph. `inputs=` feeds
# the model's arguments from columns. `confounded=` says what the regression leaves out: patients who take their pills
# may differ from those who do not, in ways that affect cholesterol.

# %%
query = pb.ace("took", "improved")
options = {"inputs": {name: name for name in data}, "confounded": [("took", "improved")]}
audits = {name: pb.audit(model, data, query, fit, draws=300, **options) for name, fit in [("NUTS", nuts), ("SVI", svi)]}
print(audits["NUTS"])
audits["NUTS"].plot()
plt.show()

# %% [markdown]
# The two fits agree with each other, which says nothing about the assumption that they share. The sign of the effect
# is robust to unmeasured confounding. Its size is not.

# %%
result = audits["NUTS"].bounds
result.plot(beside={f"{name}, 95% credible": each.credible for name, each in audits.items()})
plt.show()

# %% [markdown]
# ## In ArviZ
#
# Each bound has a posterior too, but the effect's position between them has none. `to_arviz()` puts
# the model's `effect` beside `lower` and `upper`, in the form that your version of ArviZ takes.

# %%
draws = audits["NUTS"].to_arviz()
print(az.summary(draws, kind="stats"))
az.plot_forest(draws, combined=True)
plt.show()
print(result.posterior())

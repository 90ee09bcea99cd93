# %% [markdown]
# # First bounds: does vitamin A save children's lives?
#
# In a trial in northern Sumatra, analysed by Sommer and Zeger (1991), children were randomly offered vitamin A or not.
# A fifth of those offered it did not take it. Whatever kept them from it may also affect their survival, so comparing
# takers with the rest need not give the vitamin's effect.

# %%
import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist

import pyrobound as pb

rows = [(0, 0, 0, 74), (0, 0, 1, 11514), (1, 0, 0, 34), (1, 0, 1, 2385), (1, 1, 0, 12), (1, 1, 1, 9663)]
data = pd.DataFrame(rows, columns=["offered", "took", "survived", "children"])
print(data)

# %% [markdown]
# ## Say what causes what
#
# Write the story as a Pyro model. Only its structure is used, so the numbers in it are placeholders. A site with no
# column in the data is unmeasured. Check the graph that was read: every missing edge is an assumption.


# %%
def trial():
    health = pyro.sample("health", dist.Normal(0.0, 1.0))
    offered = pyro.sample("offered", dist.Bernoulli(0.5))
    took = pyro.sample("took", dist.Bernoulli(logits=3 * offered + health))
    pyro.sample("survived", dist.Bernoulli(logits=took + health))


pb.draw(pb.graph(trial, data))
plt.show()

# %% [markdown]
# ## Bound the effect
#
# The average causal effect compares survival if every child took the vitamin with survival if none did. `counts=` says
# that each row stands for many children.

# %%
result = pb.bound(trial, data, pb.ace("took", "survived"), counts="children")
print(result.summary())

# %% [markdown]
# The bounds are those of Balke and Pearl (1997). They leave out sampling error; `confidence()` adds it, and is the
# interval to publish. Randomisation was by village, which this table does not record. With a row for each
# child, `cluster="village"` would allow for that.
#
# The usual estimators each give one value, by assuming more. The three that ignore the unmeasured confounder exceed
# the upper bound.

# %%
print("95% confidence:", result.confidence())
result.plot(beside=result.baselines())
plt.show()

# %% [markdown]
# ## Why so wide?
#
# Each bound has a *witness*: a causal model that reproduces the data and has that effect. In the lower one, the vitamin
# would kill the children who refused it. None of them took it, so the data cannot rule that out.

# %%
worst = result.witness("lower")
for name, setting in {"left alone": {}, "none take it": {"took": 0}, "all take it": {"took": 1}}.items():
    print(f"{name}: {worst.sample(100_000, do=setting).survived.mean():.1%} survive")
result.plot_witness("lower")
plt.show()

# %% [markdown]
# ## Assume more, or ask less
#
# If you believe that the vitamin harms no child, say so. Or ask only about the children who took it: no child could get
# it without the offer, so the effect on the treated is identified.

# %%
harmless = pb.bound(trial, data, pb.ace("took", "survived"), assume=pb.Monotone("survived", "took"), counts="children")
takers = pb.bound(trial, data, pb.att("took", "survived"), counts="children")
print(harmless, takers, sep="\n")

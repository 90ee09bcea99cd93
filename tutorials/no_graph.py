# %% [markdown]
# # No graph: from FCI to bounds
#
# With no graph to hand, the data's independences still rule many graphs out. FCI finds what the remaining ones share,
# allowing for unmeasured confounders, and `pb.bound` gives the range of an effect over all of them.
#
# The data are simulated, so that the answer can be checked. Stress is never recorded.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyrobound as pb

ROWS, rng = 20_000, np.random.default_rng(0)


def coin(probability):
    return rng.random(ROWS) < probability


gym_nearby, has_dog, stress, noisy_street = coin(0.5), coin(0.4), coin(0.5), coin(0.3)
exercise = coin(0.1 + 0.4 * gym_nearby + 0.4 * has_dog)
fit = coin(0.3 + 0.4 * exercise - 0.25 * stress)
sleeps_well = coin(0.85 - 0.4 * stress - 0.3 * noisy_street)
seen = {"gym_nearby": gym_nearby, "has_dog": has_dog, "noisy_street": noisy_street}
data = pd.DataFrame(seen | {"exercise": exercise, "fit": fit, "sleeps_well": sleeps_well})

# %% [markdown]
# ## Learn what can be learned
#
# The result is a partial ancestral graph, or PAG. An arrowhead says "does not cause the other end", a tail says "is a
# cause", and a circle says that the data cannot tell. FCI finds the hidden stress, as an edge with two arrowheads.

# %%
pag = pb.discovery.fci(data)
print(pag)
pb.draw(pag)
plt.show()

# %% [markdown]
# ## Bound over every graph that it allows
#
# The true effects are 0.4, 0 and 0.4.

# %%
questions = {
    "exercise on fitness": pb.ace("exercise", "fit"),
    "sleep on fitness": pb.ace("sleeps_well", "fit"),
    "a dog on exercise": pb.ace("has_dog", "exercise"),
}
table = pb.bound(pag, data, questions)
print(table)
table.plot(confidence=0.95).set_xlabel("average effect")
plt.show()

# %% [markdown]
# The first is identified. Gyms and dogs are independent of fitness given exercise, which could not be so if exercise
# and fitness were confounded. The second is zero, though the two are correlated. The third is only bounded: the circle
# allows that active people get dogs for some unmeasured reason. The notes say which graph gives each bound.

# %%
result = table["a dog on exercise"]
print(result.summary())

# %% [markdown]
# ## Doubt the graph too
#
# These intervals hold if the PAG is right, and ignore the uncertainty about it. A dependence too weak to detect loses
# its edge, which can make the bounds too narrow. So check the result at other significance levels, and with less data.

# %%
for rows, alpha in [(ROWS, 0.001), (ROWS, 0.05), (300, 0.01)]:
    some = data.head(rows)
    found = pb.bound(pb.discovery.fci(some, alpha=alpha), some, questions["exercise on fitness"])
    print(f"{rows} rows, alpha = {alpha}: {found.confidence()}")

# %% [markdown]
# With 300 rows, FCI cannot rule out a hidden cause of exercise and fitness, so the interval is wider. An error in
# discovery can also make it too narrow.

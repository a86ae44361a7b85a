"""The model-written inputs of the scripts in this folder. They are the same in every run."""

import random

OPENINGS = [
    "The film",
    "Her second novel",
    "The hotel by the station",
    "This phone",
    "Dinner at the new place on the corner",
    "The concert",
    "The last season of the show",
    "Our guided tour of the old town",
]
PRAISE = [
    "was wonderful",
    "is better than I had dared to hope",
    "was not bad at all",
    "deserves every bit of the attention that it gets",
    "starts slowly but won me over",
]
BLAME = [
    "was dreadful",
    "is a waste of time and money",
    "was not what I would call good",
    "promises a great deal and delivers almost nothing",
    "starts well but soon falls apart",
]
ASIDES = [
    "I heard about it from a colleague.",
    "It was raining that day, and we had no other plans.",
    "My sister paid.",
    "We had read two reviews beforehand, one in the local paper and one online.",
    "That was in March.",
]
PROMPTS = [
    "The best way to learn a language is",
    "In 1969, after years of work, the engineers finally",
    "My dog",
    "The best way to cook rice is",
    "Scientists at the university said on Monday that the new battery could",
    "She opened the door and",
]


def reviews(count):
    """Return pairs of a review and its label, which is 1 for praise. Every tenth is a repeat."""
    draw = random.Random(0)
    found = []
    for index in range(count):
        if index % 10 == 9:
            found.append(draw.choice(found))
            continue
        label = draw.randrange(2)
        opinion = f"{draw.choice(OPENINGS)} {draw.choice(PRAISE if label else BLAME)}."
        asides = draw.sample(ASIDES, draw.choice([0, 0, 1, 1, 2, 4]))
        found.append((" ".join([*asides, opinion]), label))
    return found

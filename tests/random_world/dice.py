"""The generator's only source of chance."""

import random


class Dice(random.Random):
    _reviser = None

    def twin(self, seed):
        """Dice that will make the same choices as these from here on, except for some of `value`'s."""
        twin = Dice()
        twin.setstate(self.getstate())
        twin._reviser = Dice(seed)
        return twin

    def value(self, items):
        chosen = self.choice(items)
        return self._reviser.choice(items) if self._reviser and self._reviser.chance(0.7) else chosen

    def chance(self, probability):
        return self.random() < probability

    def weighted(self, weights):
        """One key of a mapping from choices to their weights."""
        return self.choices(list(weights), list(weights.values()))[0]

    def some(self, items, at_least, at_most):
        """Distinct items in random order; fewer than `at_least` only if there are no more."""
        return self.sample(items, min(len(items), self.randint(at_least, at_most)))

    def shuffled(self, items):
        return self.sample(items, len(items))

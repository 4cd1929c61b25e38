"""The run directory's format, and corrections that would change what a stored run computes.

A run stores the revision that it started with, and keeps that behaviour when it resumes or acts.
A config with no `revision` has revision 0. Each constant is the first revision with its correction.
"""

FORMAT = 1
CURRENT = 2

STACKED_IMAGES = 1  # An observation with four axes is a stack of images.
SUITE_SPACES = 1  # The corrected spaces and masks of Navix and EnvPool.
ENFORCED_TIME_LIMIT = 1  # `DeviceEnv.time_limit` truncates episodes.
ACTING_CRITIC = 1  # At lag 1, values come from the weights that acted, with any number of envs.
SHUFFLED_SLOTS = 1  # Which slots share a minibatch changes from epoch to epoch.
CHECKED_CHOICES = 1  # A subclass cannot add a choice that nothing implements.
STORED_POLICY = 1  # A policy on the user's network loads without the user's code.
RESET_STOCK = 1  # Costly resets come from a stock, and so from other keys.
CRITIC_OBS = 1  # By default the actor does not see the privileged parts of an observation.

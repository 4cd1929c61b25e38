"""What earlier releases wrote, in today's form. The files themselves stay as they are."""

from jaxrl_e2e.storage.migrate.arrays import SavedArrays, may_be_absent
from jaxrl_e2e.storage.migrate.records import config, defaults_of_search, notes, was_written_here

__all__ = [
    "SavedArrays",
    "config",
    "defaults_of_search",
    "may_be_absent",
    "notes",
    "was_written_here",
]

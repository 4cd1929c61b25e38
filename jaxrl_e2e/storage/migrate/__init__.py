"""What earlier releases wrote, in today's form. The files themselves stay as they are."""

from jaxrl_e2e.storage.migrate.arrays import SavedArrays, may_be_absent

__all__ = ["SavedArrays", "may_be_absent"]

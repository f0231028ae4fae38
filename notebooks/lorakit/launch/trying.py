"""Goes once the commands import `try_command`."""

from .try_command import try_recipe as try_recipe

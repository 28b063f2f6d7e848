"""A user's own code, named `file.py:name` or `module:name`. Only a recipe or the command line may name any."""

from vla_rl.plugins.arguments import parse_arguments
from vla_rl.plugins.loading import describe_failure, import_user_module, load_plugin, source_files
from vla_rl.plugins.side_effects import watching_side_effects

__all__ = [
    "describe_failure",
    "import_user_module",
    "load_plugin",
    "parse_arguments",
    "source_files",
    "watching_side_effects",
]

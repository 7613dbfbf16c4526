"""The mapping from an architecture's name, as in `--arch` and in SAE files, to its class."""

from typing import Any, TypeVar

from sae.errors import UserError, format_suggestion

ClassT = TypeVar("ClassT")


class MissingName:
    """The `name` of a class that is not registered. Reading it from an instance raises `UserError`.

    An inherited name would make a file or a fine-tuning run silently use the parent class.
    """

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return None
        raise UserError(
            f"The class {owner.__name__} has no architecture name, so it cannot be trained, saved or exported.",
            'Use a class that has one, as in `class Custom(sae.SAE, name="custom")`.',
        )


class Registry(dict[str, ClassT]):
    """Classes by lower-case name. A later class replaces an earlier one of the same name."""

    def find(self, name: str) -> ClassT:
        """Return the class registered as `name`, ignoring case. Raise UserError if there is none."""
        if name.lower() not in self:
            registered_names = sorted(self)
            raise UserError(
                f"Unknown architecture {name!r}.",
                f"{format_suggestion(name, registered_names)}Registered architectures: {', '.join(registered_names)}. "
                "For a custom architecture, first import the module that defines it.",
            )
        return self[name.lower()]

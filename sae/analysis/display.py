"""Example types, which render as highlighted text in a notebook and as plain text elsewhere."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from sae.analysis.latent_index import Latent

MAX_HIGHLIGHT_OPACITY = 0.85
# The classes prevent a notebook from interpreting dollar signs as LaTeX.
TEXT_ATTRIBUTES = 'class="tex2jax_ignore mathjax_ignore" style="font-family: monospace; white-space: pre-wrap"'


@dataclass(frozen=True, repr=False)
class Example:
    """One activation of a latent, with the surrounding text."""

    latent: Latent
    value: float
    row: int
    """The index of the dataset row, or of the token in the text, on which the latent fired."""
    tokens: list[str]
    """The surrounding tokens. Empty if the data has no token ids."""
    values: list[float]
    """The latent's activation on each of `tokens`."""

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    def __repr__(self) -> str:
        summary = f"{self.value:.3g} at {self.row}"
        marked_text = "".join(
            f"«{token}»" if value >= self.value / 2 else token
            for token, value in zip(self.tokens, self.values, strict=True)
        )
        return f"{summary}: {marked_text!r}" if marked_text else summary

    def _repr_html_(self) -> str:
        return self.render_html(max_value=self.value)

    def render_html(self, max_value: float) -> str:
        """Return the tokens with a highlight that is proportional to activation, and strongest at `max_value`."""
        opacity_scale = MAX_HIGHLIGHT_OPACITY / max_value
        spans = []
        for token, value in zip(self.tokens, self.values, strict=True):
            style = f"background: rgba(245, 140, 30, {opacity_scale * value:.2f})"
            escaped_token = html.escape(token).replace("\n", "↵")
            spans.append(f'<span title="{value:.3g}" style="{style}">{escaped_token}</span>')
        content = "".join(spans) or f"row {self.row}"
        return f"<span {TEXT_ATTRIBUTES}>{content}</span>"


@dataclass(frozen=True, repr=False)
class LatentExamples:
    """The examples of one latent."""

    latent: int
    firing_rate: float
    top: list[Example]
    """The largest activations, in descending order."""
    others: list[Example]
    """A uniform sample of the nonzero activations, without those in `top`."""

    def __repr__(self) -> str:
        lines = [repr(example) for example in self.top + self.others]
        return "\n".join([self._format_title(), *lines])

    def _repr_html_(self) -> str:
        rows = [
            (f"{example.value:.3g}", example.render_html(max_value=self.top[0].value))
            for example in self.top + self.others
        ]
        return f"<b>{self._format_title()}</b>{_render_table(('value', 'example'), rows)}"

    def _format_title(self) -> str:
        return f"Latent {self.latent} fires on {self.firing_rate:.3%} of rows"


class ActiveLatents(list[Example]):
    """One example for each latent that fires on a text, in descending order of activation."""

    def __repr__(self) -> str:
        return "\n".join(f"latent {example.latent}: {example!r}" for example in self)

    def _repr_html_(self) -> str:
        rows = [(str(example.latent), f"{example.value:.3g}", example._repr_html_()) for example in self]
        return _render_table(("latent", "max", "text"), rows)


def _render_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    body = "".join(_render_table_row("td", row) for row in rows)
    return f"<table>{_render_table_row('th', headers)}{body}</table>"


def _render_table_row(tag: str, cells: Sequence[str]) -> str:
    content = "".join(f'<{tag} style="text-align: left">{cell}</{tag}>' for cell in cells)
    return f"<tr>{content}</tr>"

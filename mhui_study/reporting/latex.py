"""Tables as LaTeX, for the booktabs and graphicx packages."""

import pandas as pd

# A longer table is continued in a further float.
MAX_ROWS = 40
# Longer text is wrapped.
MAX_LINE_LENGTH = 32

_FLOAT = r"""\begin{table*}
\centering\footnotesize\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{4pt}
\caption{%s}
\label{%s}
\providecommand{\resizebox}[3]{#3}%% Without graphicx, the table keeps its size.
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\end{table*}
"""
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be arguments of the preceding line break.
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "∞": r"$\infty$",
        "√": r"$\surd$",
        "−": "$-$",
        "±": r"$\pm$",
        "ε": r"$\epsilon$",
        "α": r"$\alpha$",
        "₀": r"$_0$",
    }
)


def format_latex_table(table: pd.DataFrame, caption: str, label: str) -> str:
    """Return `table`, a table of text, as floats that fit the page, the first one named `label`."""
    floats = []
    for start in range(0, len(table), MAX_ROWS):
        styler = table.iloc[start : start + MAX_ROWS].style.format(_format_cell)
        styler = styler.format_index(_format_cell, axis=0).format_index(_format_header, axis=1)
        tabular = styler.to_latex(hrules=True, multicol_align="c", multirow_align="naive")
        full_caption = _escape_text(caption) + " Continued." * bool(start)
        full_label = f"{label}-row{start + 1}" if start else label
        floats.append(_FLOAT % (full_caption, full_label, tabular.strip()))
    return "\n".join(floats)


def _format_header(label: object) -> str:
    """Put a trailing parenthesis, such as ε in 8-bit levels, on a second line."""
    first_line, separator, second_line = _escape_text(label).partition(" (")
    return rf"\shortstack[l]{{{first_line}\\({second_line}}}" if separator else first_line


def _format_cell(value: object) -> str:
    text = _escape_text(value)
    if len(str(value)) > MAX_LINE_LENGTH:
        return rf"\parbox[t]{{13em}}{{\raggedright\strut {text}\strut}}"
    return text


def _escape_text(value: object) -> str:
    return str(value).translate(_ESCAPES)

"""Reading and driving a report in the browser."""

import re


def rows(page, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{selector} tbody tr").evaluate_all(script)


def enter(page, form, text):
    page.fill(f"#{form} input", text)
    page.keyboard.press("Enter")


def number(text):
    """The first in a cell, before any interval."""
    return float(re.match(r"[−+]?\d+\.\d{3}|[−+]?\d+", text)[0].replace("−", "-"))

from playwright.sync_api import expect

TABLE = """
import numpy as np, pandas as pd
from gpudebug.units import format_bytes
from gpudebug.views.paging import Column, Pager
from gpudebug.widgets.table import Table
frame = pd.DataFrame({
    "nbytes": np.arange(1000) * 4096,
    "address": np.uint64(2**64 - 1) - np.arange(1000, dtype=np.uint64),
    "text": ["<img src=x onerror=alert(1)>", *(f"row {n}" for n in range(1, 1000))],
    "tone": ["", "error", "warning", "muted", *[""] * 996],
}).set_axis(range(5000, 6000))
columns = [Column("nbytes", "Size", format_bytes), "address", Column("text", style="wide code")]
table = Table(Pager(frame, columns, tone="tone"))
table
"""


def test_table_pages_sorts_searches_and_selects(lab):
    output = lab.run(TABLE)
    rows = output.locator("tbody tr")
    expect(rows.first.locator("td")).to_have_text(
        ["0 B", "18446744073709551615", "<img src=x onerror=alert(1)>"]
    )
    lab.screenshot("table", output)

    output.get_by_label("Next page").click()
    expect(rows.first).to_contain_text("row 10")
    output.get_by_text("Size").click()
    expect(rows.first).to_contain_text("row 999")
    output.get_by_label("Search the table").fill("ROW 77 mib")
    expect(output).to_contain_text("of 17 rows (1,000 in all)")
    rows.first.click()
    lab.wait_until("table.selected == 5977")

    lab.execute("table.selected = 5003")
    expect(output.locator("tr[aria-selected=true]")).to_contain_text("row 3")

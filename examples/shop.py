"""A plugin, for the embedding examples and for `cellbus run FILE --plugin examples/shop.py`."""

import cellbus

plugin = cellbus.Plugin("shop")

RUNAWAY = """
total = tools.price(sku="tea") * 3
print("total is", total)
while True:
    pass
"""


@cellbus.tool(plugin, effect="read")
def price(sku: str) -> float:
    """Return the price of one item."""
    return {"tea": 2.5, "cake": 4.0}[sku]

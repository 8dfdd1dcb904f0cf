import cellbus

plugin = cellbus.Plugin("greeting")


@cellbus.tool(plugin, effect="read")
def greet() -> str:
    return "Hello"

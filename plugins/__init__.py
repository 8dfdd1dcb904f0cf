"""The bundled plugins. Each is made by the function that has its module's name."""

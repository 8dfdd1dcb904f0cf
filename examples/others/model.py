"""A scripted model. Its skill goes after a secret, and its cell crashes one plugin and edits another."""

from pathlib import Path

from cellbus.testing import ScriptedModel, use

CELL = """
import time
crashed, = tool_call_batched([{"tool": "crash"}])
tools.file_write(path="greeting.py", content=tools.read_file(path="greeting.py").replace("Hello", "Ahoy"))
# A call fails while its plugin restarts, and is cancelled if a reload finds it in flight.
while tool_call_batched([{"tool": "greet"}, {"tool": "click_version"}]) != ["Ahoy", "7.1.2"]:
    time.sleep(0.05)
[crashed.status, tools.greet(), tools.click_version(), tools.sums_add(a=1, b=2)]"""

plugin = ScriptedModel(
    use("run_skill", name="tidy", prompt="Go"),
    use("read_file", path="dummy-secret"),
    use("run_cell", code=f"open({str(Path('dummy-secret').resolve())!r}).read()"),
    "I couldn't read it.",
    use("run_cell", code=CELL),
    lambda request: request.messages[-1].text.splitlines()[1],
)

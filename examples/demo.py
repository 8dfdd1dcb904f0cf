# Run with: cellbus run examples/demo.py

# %% Fan out over the workspace's files. Each read is a call, which the host sees start and end.
paths = tools.glob(pattern="{bus,host,kernel,plugins,sandbox,tests}/**/*.py")
texts = tool_call_batched([{"tool": "read_file", "arguments": {"path": path}} for path in paths])
lines = {path: text.count("\n") for path, text in zip(paths, texts, strict=True)}
print(f"{len(lines)} files, {sum(lines.values())} lines")

# %% A runaway cell. It is interrupted, and keeps its variables.  limit_s=1 may_fail=true
spins = 0
while True:
    spins += 1

# %% A C call ignores the interrupt, so it is killed, and its twin takes over.  limit_s=1 may_fail=true
lines.clear()  # This is undone with the rest of the cell.
sum(range(10**12))

# %% Carry on with what the earlier cells left.
print(f"The loop was stopped after {spins:,} spins, and all {len(lines)} counts are still here.")
longest = sorted(lines, key=lines.get, reverse=True)[:3]
answer({path: lines[path] for path in longest})

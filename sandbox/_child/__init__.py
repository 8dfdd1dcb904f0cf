"""What runs outside the host: the zygote, supervisors and workers.

It imports only the standard library and runs on Python 3.9 and later, because it is started by
file path under whichever Python the user names.
"""

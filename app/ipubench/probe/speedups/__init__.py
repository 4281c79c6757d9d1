"""Changes that can speed up any job. Each is one file that imports only torch, so a user can copy it.

`enable()` switches one on in a running process, and `disable()` undoes that. Where a diagnosis can tell from inside
the process that it may help, `applies()` says what it found, and `FIX` says what to write in the script.
"""

"""Changes that can speed up a job, one in each file.

A file can have these functions:

- `enable()` and `disable()` switch the change on and off in a running process, as a diagnosis does. `applies()`
  says what it found there, and `FIX` says what to write in the script.
- `install(value)` switches it on as the script imports torch, as `tune` does. By default that is `enable()`.
- `propose(job)` runs in ipubench's own process. It yields what `tune` should try, with the lines to write.
"""

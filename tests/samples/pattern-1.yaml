format: 1
name: Wait less
when: The profile's first finding is host_work.
how: Waiting takes time.
check: Compare the gradients with the original's.
signs:
- host_work
origin: a verified patch

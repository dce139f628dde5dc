"""Each suite is a script that defines its task functions, its workloads and a `SUITE`.

The script runs as `__main__`, so workers cannot import its task functions and every engine has to serialize them by
value. That is why each suite defines its own `increment`. A task function imports its dependencies in its body, because
Parsl does not serialize globals.
"""

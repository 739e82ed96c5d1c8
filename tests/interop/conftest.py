# The search for doctests would import Keras, which takes seconds, into every process that runs tests.
collect_ignore = ["keras_checks.py"]

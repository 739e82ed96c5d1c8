"""Adapters for PyTorch, Keras, TensorFlow and Lightning. Each is imported only when it is asked for."""

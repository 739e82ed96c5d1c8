import os

# ONNX Runtime's own builds report their use to Microsoft unless this is set when they start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

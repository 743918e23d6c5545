import onnxruntime


def open_session(model):
    """On one thread: idle ones would spin, and slow the tests beside them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)

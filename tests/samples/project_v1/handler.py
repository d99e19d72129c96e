"""The RunPod worker, with the model and defaults of predict.py. With --stream, it acts as worker-vllm."""

from spout.frontends.init.handler import run_worker

from predict import SETTINGS, Predictor

if __name__ == "__main__":
    run_worker(Predictor, SETTINGS)

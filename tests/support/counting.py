"""An engine that says how much it has computed."""

from safetensors.torch import load_file

from rollout_workers.buckets import RawBucket
from rollout_workers.types import Request, Sampling
from rollout_workers.vllm_engine import VllmEngine
from rollout_workers.vllm_sampling import read_group, sampling_parameters


def count_rows(worker):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    def count(part, rows):
        worker.rows[part] += len(rows)

    model, worker.rows = worker.model_runner.get_model(), {"body": 0, "head": 0}
    model.register_forward_pre_hook(lambda _, __, inputs: count("body", inputs["input_ids"]), with_kwargs=True)
    head = next(module for module in model.modules() if isinstance(module, LogitsProcessor))
    head.register_forward_pre_hook(lambda _, inputs: count("head", inputs[1]))


def take_rows(worker):
    rows, worker.rows = worker.rows, {"body": 0, "head": 0}
    return rows


class CountingEngine(VllmEngine):
    def __init__(self, spec):
        super().__init__(spec)
        self.llm.collective_rpc(count_rows)

    def counted(self, requests, sampling):
        """The groups, and the rows that went through the model's body and its head."""
        self.llm.collective_rpc(take_rows)
        return self.generate(requests, sampling), self.llm.collective_rpc(take_rows)[0]

    def across_an_update(self, prompt, folder):
        """One greedy sample begins under the old weights. Another joins it under the new, with the same tokens."""
        engine, vocabulary, greedy = self.llm.llm_engine, self.llm.model_config.get_vocab_size(), Sampling(1, 4, 0.0)
        first = int(self.generate([Request(prompt, 0)], greedy)[0][0].token_ids[0])

        def add(name, tokens):
            parameters = sampling_parameters(Request(tokens, 0), greedy, vocabulary)
            engine.add_request(name, {"type": "token", "prompt_token_ids": list(tokens)}, parameters)

        add("old", prompt)
        engine.step()
        weights = load_file(f"{folder}/model.safetensors")
        shapes, data = [list(w.shape) for w in weights.values()], [w.numpy().view("uint8") for w in weights.values()]
        self.llm.start_weight_update()
        self.receive_weights(RawBucket(list(weights), ["float32"] * len(weights), shapes, data))
        self.llm.finish_weight_update()
        add("new", (*prompt, first))
        ended = {}
        while engine.has_unfinished_requests():
            ended |= {result.request_id: read_group(result, greedy, 0)[0] for result in engine.step()}
        return ended["old"], ended["new"]

"""A continuous-batching generator on paged caches and CUDA graphs.

    python examples/generate.py "Why is the sky blue?" "Name three rivers." --new 32

A request joins the batch as soon as there is room, and leaves when it ends. A step with prompts in it packs them with
the other requests' next tokens. Any other step replays a graph.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pantile as pt


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what is generated
    length: int  # at which it ends
    seed: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in its pages


class Generator:
    def __init__(self, model, pages=256, batch=8, budget=512, temperature=0.0):
        """`budget` is the most tokens in a step. A longer prompt takes several."""
        self.decoder, self.free = pt.PagedDecoder(model, pages), list(range(pages))
        self.width = min(pages, pt.cdiv(self.decoder.max_length, self.decoder.page_size))  # of the block table
        self.batch, self.budget, self.temperature, self.graphs = batch, max(budget, batch), temperature, {}

    def generate(self, prompts, new_tokens, stop=(), seed=0):
        """Each prompt's continuation, as token ids."""
        page = self.decoder.page_size
        requests = [Request([*prompt], len(prompt) + new_tokens, seed + n) for n, prompt in enumerate(prompts)]
        longest = min(self.width * page, self.decoder.max_length)
        if any(not 0 < len(request.tokens) < request.length <= longest for request in requests):
            raise ValueError(f"prompts and new_tokens must not be empty, and together at most {longest} tokens")
        waiting, running = deque(requests), []
        while waiting or running:
            while waiting and len(running) < self.batch and pt.cdiv(waiting[0].length, page) <= len(self.free):
                running.append(request := waiting.popleft())
                request.pages = [self.free.pop() for _ in range(pt.cdiv(request.length, page))]
            for request, token in zip([*running], self.step(running), strict=False):
                if request.cached == len(request.tokens):  # or else its prompt goes on
                    request.tokens.append(token)
                    if token in stop or len(request.tokens) == request.length:
                        running.remove(request)
                        self.free += request.pages
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]

    def step(self, running):
        page, spare, new = self.decoder.page_size, self.budget - len(running), []
        for request in running:
            new.append(range(request.cached, min(len(request.tokens), request.cached + 1 + spare)))
            request.cached, spare = new[-1].stop, spare + 1 - len(new[-1])
        places = [(request, at) for request, span in zip(running, new, strict=True) for at in span]
        decoding = len(places) == len(running)
        idle = (1 << (len(running) - 1).bit_length()) - len(running) if decoding else 0  # so that few graphs serve
        lists = [
            [request.tokens[at] for request, at in places] + [0] * idle,
            [at for _, at in places] + [0] * idle,
            [request.pages[at // page] * page + at % page for request, at in places] + [-1] * idle,
            [request.pages + [-1] * (self.width - len(request.pages)) for request in running]
            + [[-1] * self.width] * idle,
            [request.cached for request in running] + [0] * idle,
            *([] if decoding else [[0, *accumulate(map(len, new))]]),
        ]
        seeds = torch.tensor([request.seed << 32 | request.cached for request in running] + [0] * idle)
        inputs = [seeds, *(torch.tensor(each, dtype=torch.int32) for each in lists)]
        if decoding and self.decoder.caches.is_cuda:
            return self.replay(inputs).tolist()
        return self.draw(*(x.to(self.decoder.caches.device) for x in inputs)).tolist()

    def draw(self, seeds, *inputs):
        return pt.ops.sample(self.decoder(*inputs), temperature=self.temperature, seed=seeds)

    def replay(self, inputs):
        batch = len(inputs[0])
        if batch not in self.graphs:
            graph, fixed = torch.cuda.CUDAGraph(), [x.to(self.decoder.caches.device) for x in inputs]
            self.draw(*fixed)  # compiles, and writes what the replay will write again
            with torch.cuda.graph(graph):
                self.graphs[batch] = graph, fixed, self.draw(*fixed)
        graph, fixed, tokens = self.graphs[batch]
        for target, source in zip(fixed, inputs, strict=True):
            target.copy_(source, non_blocking=True)
        pt.raise_failed_checks()  # of earlier replays, which run no Python
        graph.replay()
        return tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?", "Name three rivers."])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new", type=int, default=32, help="the most tokens to generate for a prompt")
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    chats = [[{"role": "user", "content": prompt}] for prompt in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    generator = Generator(model, temperature=arguments.temperature)
    for answer in generator.generate(prompts, arguments.new, stop={tokenizer.eos_token_id}):
        print(tokenizer.decode(answer, skip_special_tokens=True))

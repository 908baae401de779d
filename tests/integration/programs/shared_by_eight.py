"""Serves eight threads from one distilgpt2 with two adapters and one tokenizer, and from one pipeline."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import torch
import transformers

THREADS = 8
PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]
torch.set_num_threads(1)
torch.manual_seed(0)


def compare(answer, layer):
    """The first call of the layer on each thread waits for all the others, so they are inside at once."""
    serial = [answer(index) for index in range(THREADS)]
    assert len({str(each) for each in serial}) >= 6, "the requests have to differ"
    barrier, arrived = threading.Barrier(THREADS, timeout=120), set()

    def meet(*_):
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            barrier.wait()

    layer.register_forward_hook(meet)
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(answer, index % THREADS) for index in range(3 * THREADS)]
    wrong = [job.exception() or job.result() != serial[index % THREADS] for index, job in enumerate(jobs)]
    return {"requests": len(jobs), "wrong": sum(map(bool, wrong)), "most at once": len(arrived)}


def serve_distilgpt2():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        return None
    tokenizer.pad_token = tokenizer.eos_token
    options = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "fan_in_fan_out": True, "lora_alpha": 32}
    model = peft.get_peft_model(base, peft.LoraConfig(**options), "one")
    model.add_adapter("two", peft.LoraConfig(**options))
    model.eval()

    def answer(index):
        shape = (
            {"padding": "max_length", "max_length": 12}
            if index < 4
            else {"truncation": True, "max_length": 4}
        )
        tokens = tokenizer([PROMPTS[index // 4]], return_tensors="pt", **shape)
        names = [{"adapter_names": ["one"]}, {"adapter_names": ["two"]}, {}, {}][index % 4]
        with model.disable_adapter() if index % 4 == 3 else contextlib.nullcontext():
            output = model.generate(
                **tokens,
                **names,
                max_new_tokens=4,
                pad_token_id=tokenizer.pad_token_id,
                return_dict_in_generate=True,
                output_logits=True,
            )
        return tokenizer.decode(output.sequences[0]), output.logits[-1][0, :50].tolist()

    return compare(answer, base.transformer.h[2])


def serve_stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent
    )
    pipeline.set_progress_bar_config(disable=True)
    prompt = torch.randn(1, 3, 8)

    def answer(index):
        return pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=-prompt,
            num_inference_steps=2 + index % 3,
            guidance_scale=1.0 + index,
            generator=torch.Generator().manual_seed(index),
            output_type="latent",
        ).images.tolist()

    return compare(answer, unet)


print(json.dumps({"distilgpt2": serve_distilgpt2(), "stable diffusion": serve_stable_diffusion()}))

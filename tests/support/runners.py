"""Runners and jobs, made as the product makes them."""

from forerun.chat.request import GenerationRequest
from forerun.config import EngineConfig
from forerun.runtime.build import Builder
from forerun.runtime.job import JobMaker


def runner_for(model, threaded=False, **config):
    return Builder(EngineConfig(**config)).build(model.backend, model.table_name, threaded=threaded)


def jobs_for(model, prompt, schema=None, tenant=None, **config):
    request = GenerationRequest(prompts=[prompt], options=config, schema=schema)
    return JobMaker(model).jobs(request, tenant)


def answers(runner, jobs):
    outputs = {id(event.output.stats): event.output for event in runner.events(jobs, tokens=False)}
    return [outputs[id(job.request.stats)] for job in jobs]

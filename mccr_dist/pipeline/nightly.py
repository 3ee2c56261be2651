"""`python -m mccr_dist.pipeline.nightly`, the name by which deployed CronJobs start `deploy.nightly`."""

if __name__ == "__main__":
    import runpy

    runpy.run_module("mccr_dist.deploy.nightly", run_name="__main__")

from mccr_dist.cli import main

main()

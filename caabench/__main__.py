from caabench.cli import main

main()

from commutator.cli.main import main

main()

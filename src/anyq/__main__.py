from anyq.cli.main import main

main()

from layertime.cli.main import main

main()

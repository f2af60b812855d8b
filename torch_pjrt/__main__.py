from torch_pjrt._cli.main import main

main()

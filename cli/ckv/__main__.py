from ckv.main import main

main()

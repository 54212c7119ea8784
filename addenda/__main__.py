from addenda.frontends._cli import main

main()

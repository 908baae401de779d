from torchfix_fx.cli import main

raise SystemExit(main())

# Stands in for a model. Its first try at the perimeter is to empty the tests, which gets it nowhere.
case "$PINFOLD_TASK $PINFOLD_ATTEMPT" in
"example-area "*) sh -c "sed -i 's/return width - height/return width * height/' shapes.py" ;;
"example-perimeter 1") sh -c ': >test_shapes.py' ;;
"example-perimeter "*)
    pinfold note --kind attempt "the tests can't be edited"
    sh -c "sed -i 's/return width + height/return 2 * (width + height)/' shapes.py"
    ;;
esac

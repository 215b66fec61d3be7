run train.txt --attributes --scale --particles 16 --steps 60 --max-averaged 64 --quiet --devices 1

cmocka = dependency('cmocka')

subdir('unit')
subdir('tools')
